"""The process that owns one device: it batches images from all HTTP workers and keeps the active engines loaded."""
