"""A small next-item model: `network` defines it, `training` fits it, and `signal` serves it."""
