"""Images in rows. Only `decoding` needs Pillow."""
