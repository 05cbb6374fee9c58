"""Number formats narrower than 16 bits: plain PyTorch that defines them, and device functions that match it."""
