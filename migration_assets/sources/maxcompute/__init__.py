"""MaxCompute as a source, through pyodps and the Tunnel service."""
