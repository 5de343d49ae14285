"""The storage of runs: settings, manifest, directory layout, stage cache, grades, reading and editing."""
