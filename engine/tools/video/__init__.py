"""Training a video diffusion model, and making videos with one."""
