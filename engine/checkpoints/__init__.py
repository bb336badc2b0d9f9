"""A reader and a writer for each stored format. Reading, translating and writing all go by boxes of a tensor."""
