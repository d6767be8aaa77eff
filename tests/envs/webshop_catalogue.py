"""Writes a small made-up WebShop data folder, so that tests need no download and no spaCy model."""

import json
import random

KINDS = [  # department, query, noun
    ("fashion", "men's shirts", "Shirt"),
    ("fashion", "women's boots", "Boots"),
    ("garden", "floor lamps", "Lamp"),
    ("beauty", "hair masks", "Mask"),
    ("electronics", "hdmi cables", "Cable"),
    ("grocery", "meat snacks", "Jerky"),
]
ATTRIBUTES = ["easy care", "heavy duty", "long lasting", "eco friendly", "travel size", "quick drying"]
COLOURS = ["Black", "Navy", "Red", "White", "Olive", "Teal"]
SIZES = ["Small", "Medium", "Large", "Queen", "King"]


def write_files(folder, products, labels, nouns):
    folder.mkdir(parents=True, exist_ok=True)
    files = {"items_shuffle_1000.json": products, "items_ins_v2_1000.json": labels, "title_nouns.json": nouns}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_catalogue(folder, seed=0):
    """72 products with 9 goals each: 500 goals for validation and 148 for training."""
    rng = random.Random(seed)

    def some(values, count):  # only random() is the same in every version of Python
        return sorted(values, key=lambda _: rng.random())[:count]

    products, labels, nouns = [], {}, {}
    for number in range(72):
        category, query, noun = KINDS[number % len(KINDS)]
        asin, brand, attributes = f"B{number:09d}", f"Maker{number}", some(ATTRIBUTES, 2)
        price = round(5 + 200 * rng.random(), 2)
        products.append(
            {
                "asin": asin,
                "name": f"{brand} {attributes[0].title()} {noun}",
                "full_description": f"One of our {query}. " * (1 + number % 9),
                "small_description": [f"Made to be {attributes[1]}.", "Ships in a box."],
                "pricing": f"${price:.2f}" if number % 4 else f"${price:.2f} - ${price + 15:.2f}",
                "customization_options": {
                    "Size": [{"value": value} for value in some(SIZES, 3)],
                    "Color": [{"value": value} for value in some(COLOURS, 3)],
                },
                "category": category,
                "query": query,
                "product_category": f"Shop › {category} › {query}",
            }
        )
        instruction = f"Find me {', '.join(attributes)} {query} by {brand}"
        labels[asin] = {
            "attributes": attributes,
            "instruction": instruction,
            "instruction_attributes": attributes,
        }
        nouns[asin] = [brand.lower(), noun.lower()]
    return write_files(folder, products, labels, nouns)
