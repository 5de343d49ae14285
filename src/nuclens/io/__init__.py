"""Readers and writers of file formats. They report what a file contains and infer nothing."""
