"""Images, masks, labels, geometry and overlays."""
