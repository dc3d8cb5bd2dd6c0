"""What the optimization passes need to know about ops and values."""
