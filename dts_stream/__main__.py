from dts_stream.cli.main import main

main()
