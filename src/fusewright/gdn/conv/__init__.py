"""The causal depthwise convolution ahead of the gated delta rule."""
