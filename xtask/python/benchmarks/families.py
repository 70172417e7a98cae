"""Prints the table of docs/performance.md for more families of model, beside ONNX Runtime and OpenVINO."""

from benchmarks.peers import print_table
from shared.families import FAMILIES

if __name__ == "__main__":
    print_table(FAMILIES)
