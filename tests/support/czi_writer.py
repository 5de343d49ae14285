"""A minimal writer of Zeiss CZI files: a file header, subblocks, XML metadata and the subblock directory."""

import struct
from dataclasses import dataclass, field

import imagecodecs
import numpy as np

PIXEL_TYPES = {("u1", 1): 0, ("u2", 1): 1, ("f4", 1): 2, ("u1", 3): 3, ("u2", 3): 4, ("f4", 3): 8}
ZSTD = 5
FILE_HEADER_BYTES = 544


@dataclass
class Subblock:
    """One tile of one plane."""

    pixels: np.ndarray
    """An array of shape (Y, X), or (Y, X, 3) in RGB order."""
    indices: dict[str, int] = field(default_factory=dict)
    """The start index by dimension. X, Y and C default to 0, and M to the subblock's index in the file."""
    downsampling: int = 1
    """The downsampling factor, which is greater than 1 for a pyramid subblock."""
    compression: int = 0
    file_part: int = 0


def pack_segment(identifier, content):
    """Return a CZI segment: its header, followed by `content` padded to a multiple of 32 bytes."""
    content += bytes(-len(content) % 32)
    return struct.pack("<16sqq", identifier, len(content), len(content)) + content


def pack_directory_entry(subblock, mosaic_index, offset):
    """Return the directory entry of a `subblock` whose segment starts at byte `offset`."""
    height, width, sample_count = np.atleast_3d(subblock.pixels).shape
    pixel_type = PIXEL_TYPES[subblock.pixels.dtype.str[1:], sample_count]
    start_indices = {"X": 0, "Y": 0, "C": 0, "M": mosaic_index} | subblock.indices
    pyramid_type = 2 if subblock.downsampling > 1 else 0
    entry_fields = (
        pixel_type,
        offset,
        subblock.file_part,
        subblock.compression,
        pyramid_type,
        len(start_indices),
    )
    entry = struct.pack("<2siqiiB5xi", b"DV", *entry_fields)
    for axis, start in start_indices.items():
        stored_size = {"X": width, "Y": height}.get(axis, 1)
        size = stored_size * subblock.downsampling if axis in "XY" else 1
        entry += struct.pack("<4siifi", axis.encode(), start, size, 0, stored_size)
    return entry


def save_czi(path, subblocks, metadata=""):
    """Write `subblocks` to a CZI file and return `path`. `metadata` is the `Metadata` element's XML."""
    body = b""
    entries = []
    for index, subblock in enumerate(subblocks):
        entries.append(pack_directory_entry(subblock, index, FILE_HEADER_BYTES + len(body)))
        pixel_bytes = np.atleast_3d(subblock.pixels)[..., ::-1].tobytes()
        if subblock.compression == ZSTD:
            pixel_bytes = imagecodecs.zstd_encode(pixel_bytes)
        header = struct.pack("<iiq", 0, 0, len(pixel_bytes)) + entries[-1]
        body += pack_segment(b"ZISRAWSUBBLOCK", header.ljust(256, b"\0") + pixel_bytes)
    metadata_offset = FILE_HEADER_BYTES + len(body)
    xml = f"<ImageDocument><Metadata>{metadata}</Metadata></ImageDocument>".encode()
    body += pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    directory_offset = FILE_HEADER_BYTES + len(body)
    body += pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    header = struct.pack("<ii44xqq", 1, 0, directory_offset, metadata_offset).ljust(512, b"\0")
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + body)
    return path
