"""Alembic's entry point. etlmanage.ledger.schema.migrate hands it a connection, or a dialect."""

from alembic import context

given = context.config.attributes
if context.is_offline_mode():
    context.configure(
        dialect_name=given["dialect"],
        dialect_opts={"paramstyle": "named"},
        output_buffer=given["output"],
        literal_binds=True,
        version_table=given["version_table"],
    )
else:
    context.configure(connection=given["connection"], version_table=given["version_table"])

with context.begin_transaction():
    context.run_migrations()
