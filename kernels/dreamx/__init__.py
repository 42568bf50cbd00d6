"""DreamX-World: a Wan model whose keys and axes move a camera."""
