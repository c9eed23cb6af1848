#!/bin/sh
cat data/table.csv
