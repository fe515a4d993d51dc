"""A model's layers, and their activations as (image_count, position_count, channel_count)."""
