"""The process model: ranks, their launcher and their messages."""
