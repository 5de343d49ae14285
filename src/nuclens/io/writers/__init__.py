"""Writers of export formats. Nuclei and tiles are streamed in chunks, which bounds memory use on slides."""
