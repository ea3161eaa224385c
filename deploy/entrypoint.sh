#!/bin/sh
# One image is both the command and Beam's worker. A runner starts a worker with boot's own flags.
case "$1" in
  --worker_pool | --*=*) exec /opt/apache/beam/boot "$@" ;;
  *) exec dts-stream "$@" ;;
esac
