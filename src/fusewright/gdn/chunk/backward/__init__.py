"""The kernels of the chunked gated delta rule's backward. docs/design/gdn-backward.md describes them."""
