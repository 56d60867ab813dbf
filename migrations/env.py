"""Alembic's entry point. etlmanage.ledger.schema.migrate hands it a connection, or a dialect."""

from alembic import context

attributes = context.config.attributes
if context.is_offline_mode():
    context.configure(
        dialect_name=attributes["dialect"],
        dialect_opts={"paramstyle": "named"},
        output_buffer=attributes["output"],
        literal_binds=True,
        version_table=attributes["version_table"],
    )
else:
    context.configure(
        connection=attributes["connection"], version_table=attributes["version_table"]
    )

with context.begin_transaction():
    context.run_migrations()
