apiVersion: 1
datasources:
  - name: PostgreSQL
    uid: dts-series
    type: grafana-postgresql-datasource
    url: postgres:5432
    user: dts_reader
    jsonData:
      database: postgres
      sslmode: disable
      postgresVersion: 1500
    secureJsonData:
      password: $DTS_READER_PASSWORD
