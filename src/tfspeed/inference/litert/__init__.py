"""Write, quantize and run LiteRT files."""
