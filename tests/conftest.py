import os
import tempfile

# Tests neither read nor fill the user's own kernel cache.
if "ONNXGRAD_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="onnxgrad-kernels-")
    os.environ["ONNXGRAD_CACHE_DIR"] = _cache.name
