"""What the tests stand on: real services, a scripted model, and projects to drive."""
