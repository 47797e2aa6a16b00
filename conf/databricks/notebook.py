# Databricks notebook source
# MAGIC %md
# MAGIC # derec
# MAGIC Synthesizes and audits two parties' logs. Upload the wheel to a Volume and set its path below.
# MAGIC `--no-deps` keeps pip from replacing the runtime's pyspark and Delta.

# COMMAND ----------

# MAGIC %pip install --no-deps /Volumes/main/derec/files/derec_simpro-0.2.0-py3-none-any.whl
# MAGIC %pip install click jinja2 pydantic pyyaml rich safetensors scikit-learn scipy torch
# MAGIC %restart_python

# COMMAND ----------

from pathlib import Path

from derec_spark.cli import main

WIDGETS = {
    "a": "main.clean_room.a",
    "b": "main.clean_room.b",
    "subject": "user_id",
    "out": "main.derec",
    "files": "/Volumes/main/derec/files/run",
    "options": "--overwrite",
}
for name, default in WIDGETS.items():
    dbutils.widgets.text(name, default)
a, b, subject, out, files, options = map(dbutils.widgets.get, WIDGETS)

# COMMAND ----------

main(["run", f"a={a}", f"b={b}", f"--subject={subject}", f"--out={out}", f"--files={files}", *options.split()])

# COMMAND ----------

displayHTML(Path(files, "report.html").read_text(encoding="utf-8"))

# COMMAND ----------

# MAGIC %md
# MAGIC Party a may receive `parties__a__a` and `parties__a__b`, and party b the two `parties__b__` tables.
# MAGIC All other output stays in the clean room.

# COMMAND ----------

display(spark.table(f"{out}.parties__a__b"))
