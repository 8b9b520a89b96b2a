"""The servers that people usually write around a stock engine, for trtserve to be measured against."""
