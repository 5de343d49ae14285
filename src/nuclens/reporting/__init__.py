"""HTML reports, with their plots and overlays. This package only presents computed results."""
