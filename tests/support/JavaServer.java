import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.Executors;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.catalog.Namespace;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.hadoop.HadoopCatalog;
import org.apache.iceberg.rest.CatalogHandlers;
import org.apache.iceberg.rest.requests.CreateNamespaceRequest;
import org.apache.iceberg.rest.requests.CreateTableRequest;
import org.apache.iceberg.rest.requests.UpdateTableRequest;
import org.apache.iceberg.rest.responses.ConfigResponse;
import org.apache.iceberg.rest.responses.ErrorResponse;
import org.apache.iceberg.shaded.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;

/**
 * Iceberg's own REST handlers and a Spark session, on loopback. Its arguments are a folder and a process id.
 *
 * <p>It writes its address, which nobody can guess, to FOLDER/url, and lasts as long as that process.
 * ADDRESS/NAME is a REST catalog of the tables in FOLDER/NAME. ADDRESS/sql runs a statement in Spark.
 */
public class JavaServer {
  static final Configuration HADOOP = new Configuration();
  static final List<String> KINDS = List.of("namespaces", "namespace", "tables", "table");
  static ObjectMapper json;
  static Path folder;

  public static void main(String[] arguments) throws Exception {
    folder = Path.of(arguments[0]);
    var mapper = Class.forName("org.apache.iceberg.rest.RESTObjectMapper").getDeclaredMethod("mapper");
    mapper.setAccessible(true);
    json = (ObjectMapper) mapper.invoke(null);

    var server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
    var secret = "/" + UUID.randomUUID();
    server.createContext(secret, JavaServer::serve);
    server.setExecutor(Executors.newCachedThreadPool());
    server.start();
    var url = "http://127.0.0.1:" + server.getAddress().getPort() + secret;
    Files.move(Files.writeString(folder.resolve("url.part"), url), folder.resolve("url"));

    var owner = ProcessHandle.of(Long.parseLong(arguments[1]));
    while (owner.isPresent() && owner.get().isAlive()) {
      Thread.sleep(100);
    }
    Runtime.getRuntime().halt(0);
  }

  static void serve(HttpExchange exchange) throws IOException {
    var path = List.of(exchange.getRequestURI().getPath().split("/"));
    var body = new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8);
    var status = 200;
    Object answer;
    try {
      answer = path.get(2).equals("sql") ? sql(body) : rest(exchange, path.get(2), path.subList(4, path.size()), body);
    } catch (Throwable error) {
      var type = error.getClass().getSimpleName();
      status = statusOf(type);
      answer = ErrorResponse.builder().responseCode(status).withType(type).withMessage(error.getMessage()).build();
    }
    try (exchange) {
      if (exchange.getRequestMethod().equals("HEAD")) {
        exchange.sendResponseHeaders(status == 200 ? 204 : status, -1);
      } else {
        var bytes = json.writeValueAsBytes(answer);
        exchange.sendResponseHeaders(status, bytes.length);
        exchange.getResponseBody().write(bytes);
      }
    }
  }

  static int statusOf(String exception) {
    return switch (exception) {
      case "IllegalArgumentException", "ValidationException" -> 400;
      case "NoSuchNamespaceException", "NoSuchTableException" -> 404;
      case "AlreadyExistsException", "CommitFailedException" -> 409;
      default -> 500;
    };
  }

  static List<String> sql(String statement) {
    return SparkSession.builder().getOrCreate().sql(statement).collectAsList().stream().map(Row::json).toList();
  }

  /** The route is config, or a beginning of namespaces/NAMESPACE/tables/TABLE. */
  static Object rest(HttpExchange exchange, String warehouse, List<String> route, String body) throws IOException {
    var catalog = new HadoopCatalog(HADOOP, "file:" + folder.resolve(warehouse));
    var namespace = route.size() > 1 ? Namespace.of(route.get(1)) : Namespace.empty();
    var table = route.size() > 3 ? TableIdentifier.of(namespace, route.get(3)) : null;
    var kind = route.get(0).equals("config") ? "config" : KINDS.get(route.size() - 1);
    return switch (exchange.getRequestMethod() + " " + kind) {
      case "GET config" -> ConfigResponse.builder().build();
      case "GET namespaces" -> CatalogHandlers.listNamespaces(catalog, namespace);
      case "POST namespaces" ->
          CatalogHandlers.createNamespace(catalog, json.readValue(body, CreateNamespaceRequest.class));
      case "GET namespace", "HEAD namespace" -> CatalogHandlers.loadNamespace(catalog, namespace);
      case "GET tables" -> CatalogHandlers.listTables(catalog, namespace);
      case "POST tables" ->
          CatalogHandlers.createTable(catalog, namespace, json.readValue(body, CreateTableRequest.class));
      case "GET table", "HEAD table" -> CatalogHandlers.loadTable(catalog, table);
      case "POST table" -> CatalogHandlers.updateTable(catalog, table, json.readValue(body, UpdateTableRequest.class));
      default -> throw new UnsupportedOperationException(exchange.getRequestMethod() + " " + route);
    };
  }
}
