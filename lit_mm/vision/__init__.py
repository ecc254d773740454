"""From image files to tiles. Geometry is planned without pixels; only `rendering` touches them."""
