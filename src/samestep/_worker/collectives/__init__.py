"""Process groups whose native half can be thrown away and rebuilt."""
