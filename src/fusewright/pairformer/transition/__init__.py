"""The transition: a norm and a feed-forward layer."""
