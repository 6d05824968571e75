"""What each format is, how a weight is rounded to it, and its plain-PyTorch arithmetic."""
