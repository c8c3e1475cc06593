"""Put a new head on an image model, and train it on a folder of pictures for each class.

    pip install "onnxgrad[data]"
    python examples/image_classifier.py resnet18.onnx photos/

Without a folder it draws some shapes, so it can be tried on the demo's digit classifier:

    onnxgrad demo && python examples/image_classifier.py onnxgrad-demo/tuned.onnx
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import onnxgrad as og


def draw_shapes(folder):
    rng = random.Random(0)
    for shape in ("ellipse", "line", "rectangle"):
        (folder / shape).mkdir(parents=True, exist_ok=True)
        for number in range(100):
            picture = Image.new("L", (32, 32))
            corners = [rng.randint(0, 8) + far for far in (0, 0, 23, 23)]
            getattr(ImageDraw.Draw(picture), shape)(corners, fill=255, width=4)
            picture.save(folder / shape / f"{number}.png")
    return folder


folder = Path(sys.argv[2]) if sys.argv[2:] else draw_shapes(Path("shapes"))
model = og.load(sys.argv[1])
model.add_head(len(list(folder.glob("[!.]*/"))))
data = og.data.read(folder, model)
print(*data.notes, sep="\n")
train, test = data.split(0.2)

# First the head alone, whose early gradients are noise to the backbone; then everything, gently.
for weights, rate in (model.added, 3e-3), (None, 1e-4):
    trainer = og.Trainer(model, "cross_entropy", og.optim.AdamW(rate), train=weights)
    trainer.fit(train, epochs=5, validation=test, progress=True)
print(f"held out: accuracy {trainer.evaluate(test)['accuracy']:.1%}")

model.save("tuned.onnx")
print(f"wrote tuned.onnx, with its classes and resizing: try onnxgrad run tuned.onnx {folder}")
