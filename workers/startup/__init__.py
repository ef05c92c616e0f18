"""What a rank checks and measures before it serves."""
