"""Static HTML reports, which need no server and no network."""
