"""Run U-FISH with its released weights for each stdin line "image path, output path", and save the spots.

The CPU time in seconds is printed.
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import ufish
from ufish.api import UFish

weights_path = next(Path(ufish.__file__).parent.rglob("v1.0-alldata-ufish_c32.onnx"))
model = UFish()
model.load_weights_from_path(weights_path)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
model.ort_session = onnxruntime.InferenceSession(weights_path, options)

for line in sys.stdin:
    image_path, output_path = line.rstrip("\n").split("\t")
    image = np.load(image_path)
    start_time = time.process_time()
    spots, _ = model.predict(image, axes="zyx"[-image.ndim :])
    elapsed_s = time.process_time() - start_time
    np.save(output_path, spots.to_numpy(float)[:, ::-1][:, :2])
    print(elapsed_s, flush=True)
