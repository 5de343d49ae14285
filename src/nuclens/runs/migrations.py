"""Convert an earlier format of run.json in memory. The next command that edits the run saves it."""

import json
import re
from typing import Any

from nuclens.images.file_groups import get_stem
from nuclens.images.pair_pattern import PairPattern
from nuclens.io.hashing import compute_partial_hash
from nuclens.quality.features import find_required_groups
from nuclens.quality.ranker import Ranker
from nuclens.runs.directory import RunDirectory
from nuclens.runs.manifest import ProcessedImage, Stage
from nuclens.runs.stage_cache import compute_cache_key

_VERSION_1_NETWORK = {"method": "network", "outlines": "6fd0ef763bbeede0", "sizes": "6895a9bc3da9c6d5"}
"""The identity of the default network that was shipped with format version 1."""
_VERSION_1_PLANE_PATTERN = re.compile(r"(?<=[\d _.-])z[_=-]?\d+(?![a-bd-su-z])", re.IGNORECASE)


def migrate_from_version_1(manifest_json: dict[str, Any], directory: RunDirectory) -> dict[str, Any]:
    """Return `manifest_json`, a parsed version 1 manifest, converted to version 2.

    Version 1 overwrote each table in place, beside a JSON entry with its cache key, so an interrupted command
    could leave a table inconsistent with the manifest. Version 2 lists the valid results in the manifest.
    A table of version 1 is listed, under the empty key, only if its entry has the expected key.
    """
    probes = manifest_json.get("probes", [])
    ranker = Ranker.from_dict(manifest_json["ranker"], f"The ranker in {directory.manifest}")
    quality_probes = probes if "fish" in find_required_groups(ranker.features) else None
    inputs_by_stage = {
        Stage.APPEARANCE_FEATURES: None,
        Stage.LAYOUT_FEATURES: None,
        Stage.SPOTS: probes,
        Stage.SPOT_PATTERNS: probes,
        Stage.QUALITY: [ranker.digest, _VERSION_1_NETWORK, quality_probes],
    }
    for image in manifest_json["inputs"]:
        if image["status"] == "done":
            labels_key = image["fingerprints"]["segment"]
            image["stages"] = {Stage.SEGMENT: labels_key, Stage.MEASURE: "", Stage.NETWORK_FEATURES: ""}
            for stage, inputs in inputs_by_stage.items():
                key = compute_cache_key({"labels": labels_key, stage: inputs})
                if _has_table(directory, stage, image["id"], key):
                    image["stages"][stage] = ""
    return manifest_json | {"format_version": 2}


def infer_file_channels(image: ProcessedImage, pair: str) -> tuple[str, ...]:
    """Return the `file_channels` of a record of format version 1, from a run whose `--pair` was `pair`.

    That version numbered the channels in the order of their first file.
    """
    if len(image.files) == 1:
        return image.channel_names if image.channel_names_source == "the file names" else ()
    pattern = None if pair == "auto" else PairPattern.from_text(pair)
    keys: list[object] = []
    for path in image.files:
        if pattern:
            assignment = pattern.assign_file(get_stem(path), may_be_channel=True)
            keys.append(assignment and assignment.channel)
        else:
            keys.append((path.parent, _VERSION_1_PLANE_PATTERN.sub("", get_stem(path), count=1)))
    names_by_key = dict(zip(dict.fromkeys(keys), image.channel_names, strict=False))
    is_plane_stack = len(set(keys)) == 1 and image.channel_names_source != "the file names"
    return () if is_plane_stack else tuple(names_by_key[key] for key in keys)


def _has_table(directory: RunDirectory, stage: Stage, image_id: str, key: str) -> bool:
    try:
        entry = json.loads(directory.get_stage_path(stage, image_id, ".json").read_bytes())
        table_hash = compute_partial_hash(directory.get_result_path(stage, image_id, ""), include_mtime=False)
    except FileNotFoundError, ValueError:
        return False
    return bool(entry == {"fingerprint": key, "output": table_hash})
