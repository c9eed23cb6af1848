#!/bin/sh
export XPARL_HOME=/tmp/xparl-sample/home
cd /tmp/xparl-sample/release && exec /tmp/xparl-sample/venv/bin/python -m remote.launch.daemon worker < /tmp/xparl-sample/home/hosts/sample/slurm/launch/first
