"""Manual corrections of a label image: finding them in an edited mask, and applying them to labels."""
