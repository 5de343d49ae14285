"""Threshold and watershed methods. They follow published descriptions, and are not the original programs."""
