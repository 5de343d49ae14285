"""FISH spot detection, the radial position of spots in the nucleus, and statistical tests of it."""
