-- Run with psql as a superuser, before the sinks first start. It may be run again.
-- It makes no table: the sinks do. Without the schema that it makes, they fail.
\set ON_ERROR_STOP on
\getenv writer_password DTS_DATABASE_PASSWORD
\getenv reader_password DTS_READER_PASSWORD
BEGIN;

SELECT format('CREATE ROLE %I LOGIN', name)
FROM unnest(ARRAY['dts_writer', 'dts_reader']) AS name
WHERE to_regrole(name) IS NULL \gexec
ALTER ROLE dts_writer PASSWORD :'writer_password';
\if :{?reader_password}
ALTER ROLE dts_reader PASSWORD :'reader_password';
\endif

CREATE SCHEMA IF NOT EXISTS dts;
GRANT USAGE, CREATE ON SCHEMA dts TO dts_writer;
GRANT USAGE ON SCHEMA dts TO dts_reader;
ALTER DEFAULT PRIVILEGES FOR ROLE dts_writer IN SCHEMA dts GRANT SELECT ON TABLES TO dts_reader;

CREATE OR REPLACE FUNCTION dts.skip_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  RETURN NULL;
END $$;

-- The sink's upsert knows nothing of revisions, so its table gets a trigger as it is created.
CREATE OR REPLACE FUNCTION dts.prepare_series() RETURNS event_trigger LANGUAGE plpgsql
SET search_path = pg_catalog AS $$
BEGIN
  IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE object_identity = 'dts.series') THEN
    CREATE TRIGGER keep_highest_revision BEFORE UPDATE ON dts.series
      FOR EACH ROW WHEN (NEW.revision < OLD.revision) EXECUTE FUNCTION dts.skip_row();
    CREATE INDEX ON dts.series (series, "time");
  END IF;
END $$;

DROP EVENT TRIGGER IF EXISTS dts_prepare_series;
CREATE EVENT TRIGGER dts_prepare_series ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
  EXECUTE FUNCTION dts.prepare_series();

COMMIT;
