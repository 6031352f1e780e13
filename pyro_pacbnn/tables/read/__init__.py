"""How a file is written: from its bytes to cells, arrays or images."""
