"""examples/diamond_prices.py as an expert would tune it: parsed in batches, once, and then kept in memory."""

import runpy
from pathlib import Path

import keras
import tensorflow as tf

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "diamond_prices.py"))
COLUMNS, NUMBERS, GRADES = (EXAMPLE[name] for name in ("COLUMNS", "NUMBERS", "GRADES"))


def load():
    lookups = {column: keras.layers.StringLookup(vocabulary=grades) for column, grades in GRADES.items()}

    def prepare(lines):
        cells = tf.io.decode_csv(lines, ["" if column in GRADES else 0.0 for column in COLUMNS])
        rows = dict(zip(COLUMNS, cells, strict=True))
        numbers = tf.math.log1p(tf.stack([rows[column] for column in NUMBERS], axis=1))
        grades = [tf.one_hot(lookups[name](rows[name]), len(GRADES[name]) + 1) for name in GRADES]
        measured = rows["z"] > 0
        return tf.concat([numbers, *grades], axis=1)[measured], tf.math.log(rows["price"])[measured]

    lines = tf.data.TextLineDataset(str(EXAMPLE["DIAMONDS"])).skip(1).batch(1024)
    rows = lines.map(prepare, tf.data.AUTOTUNE).unbatch().cache()
    return rows.shuffle(60_000).batch(256).prefetch(tf.data.AUTOTUNE)


if __name__ == "__main__":
    EXAMPLE["main"].__globals__["load"] = load
    EXAMPLE["main"]()
