"""Where `torch.save` opens its file. Importing this module does not import torch."""

# Given a path, this function leaves the writing to C++. Its first argument is the path or the file.
ZIP_WRITER = ("torch.serialization", "_open_zipfile_writer")
