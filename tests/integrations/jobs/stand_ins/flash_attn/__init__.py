"""What frameworks import of FlashAttention, whose package needs CUDA to install. Models attend by SDPA."""
