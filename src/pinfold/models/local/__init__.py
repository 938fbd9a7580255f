"""The `local` provider: llama.cpp on this machine."""
