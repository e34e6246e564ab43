// Loaded before the reference server-everything, which would listen on every interface.
// It makes the server listen on the test's own loopback socket, whose descriptor is in $PORT.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (fd, callback) {
  return listen.call(this, { fd: Number(fd) }, callback);
};
