"""Attention whose rows share one bias."""
