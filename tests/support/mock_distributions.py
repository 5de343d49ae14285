"""Mock Python distributions, for tests of plug-ins and external methods."""


def install_distribution(directory, name, source, entry_points=""):
    """Write the module `name` and the metadata of its version 1.2 into `directory`."""
    metadata_directory = directory / f"{name}-1.2.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
    (metadata_directory / "top_level.txt").write_text(name)
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    (directory / f"{name}.py").write_text(source)
