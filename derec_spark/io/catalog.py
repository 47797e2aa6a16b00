"""SQL commands on catalog tables. Each `table_name` satisfies `is_catalog_name`, so it is safe to interpolate."""

from pyspark.sql import SparkSession

from derec_spark.config.csv_options import OutputFormat


def describe_table(spark: SparkSession, table_name: str) -> dict[str, str]:
    """Return the table's properties, such as "Provider", with their values in lower case. A missing table has none."""
    if not spark.catalog.tableExists(table_name):
        return {}
    # The table's properties follow its columns, so they replace a column that is also named "Provider".
    return {row[0]: (row[1] or "").lower() for row in spark.sql(f"DESCRIBE TABLE EXTENDED {table_name}").collect()}


def list_table_names(spark: SparkSession, schema_name: str) -> list[str]:
    """Return the unqualified names of the schema's tables and persistent views."""
    return [row.tableName for row in spark.sql(f"SHOW TABLES IN {schema_name}").collect() if not row.isTemporary]


def create_empty_table(spark: SparkSession, table_name: str, table_format: OutputFormat) -> None:
    spark.sql(f"CREATE TABLE {table_name} (id int) USING {table_format}")


def drop_table(spark: SparkSession, table_name: str) -> None:
    spark.sql(f"DROP TABLE IF EXISTS {table_name}")


def purge_delta_history(spark: SparkSession, table_name: str) -> None:
    """Delete the data files of all earlier versions of a Delta table, so that time travel cannot read them."""
    if spark.sql(f"DESCRIBE HISTORY {table_name} LIMIT 1").collect()[0]["version"] == 0:
        return
    # A table property, because `RETAIN 0 HOURS` needs a session setting that serverless compute does not allow.
    spark.sql(f"ALTER TABLE {table_name} SET TBLPROPERTIES (delta.deletedFileRetentionDuration = 'interval 0 hours')")
    spark.sql(f"VACUUM {table_name}")
