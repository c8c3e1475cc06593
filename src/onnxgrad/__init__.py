from onnxgrad import runtime
from onnxgrad.errors import *
from onnxgrad.ops import *
from onnxgrad.transforms import grad, jit, scan, value_and_grad, vmap
